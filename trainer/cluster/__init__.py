"""The workers of a cluster: finding and starting them, what they send, and their health."""
