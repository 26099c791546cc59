"""Generate each server's rules from the source of its releases."""
