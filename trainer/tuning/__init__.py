"""`tune`: finds the fastest flags that leave an experiment the same. Start at search.py."""
