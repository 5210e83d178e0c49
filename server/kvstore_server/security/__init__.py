"""Who may enter: tenants, tokens and TLS."""
