"""What keeps a block where it is: a read under way, or a pin."""
