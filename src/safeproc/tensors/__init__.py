"""Dtype guards."""
