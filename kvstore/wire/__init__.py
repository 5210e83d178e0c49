"""How messages and payloads travel on the three lanes, and what guards them on the way."""
