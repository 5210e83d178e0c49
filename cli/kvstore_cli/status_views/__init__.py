"""What `kvstore status` draws from the figures of `Client.stats`."""
