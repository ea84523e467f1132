"""The sizes to which a collective's input is padded when its length varies.

TensorFlow ties an instance key to one shape, and keeps every key for ever. So a varying length is
rounded up to one of a few sizes, each of which has a key of its own.
"""

# Each is a quarter more than the one before, up to what an int32 can count.
SIZES = tuple(sorted({5**power // 4**power for power in range(97)}))
