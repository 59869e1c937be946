"""Internal: the fork guard, the ways to start a child, its lifeline and its stacks."""
