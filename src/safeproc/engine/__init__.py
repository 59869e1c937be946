"""Internal: `launch`, its handles, and the supervision of engines."""
