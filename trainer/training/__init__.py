"""The outer loop: it asks for steps, and records, evaluates and saves between them."""
