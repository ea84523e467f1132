"""A plain eager Keras loop on the whole global batch. Start at loop.py.

It is a second statement of what a step means, so it must share no code with the engine. What looks
like duplication here is the point.
"""
