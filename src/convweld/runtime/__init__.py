"""What every op shares and that knows no op: devices, the registry, plans, launches and settings."""
