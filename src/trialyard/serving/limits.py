"""What `serve` allows its clients. docs/production.md states each of these."""

MOST_BYTES = 32 * 2**20  # of one body
MOST_BUFFERED_BYTES = 256 * 2**20  # of all bodies that are being received, waiting or in work
SMALL_BYTES, RESERVED_BYTES = 2**18, 16 * 2**20  # that last part is only for bodies this small

UPLOAD_SECONDS = 60
STALL_SECONDS = 10  # without a byte of the body
IDLE_SECONDS = 30  # to send the headers, or to read an answer
LAST_REQUEST_SECONDS = 60  # after a stop signal

MOST_ROWS = 100_000
MOST_CELLS = MOST_BYTES // 2
MOST_OUTPUTS = 5_000_000  # probabilities or numbers in one answer
BATCH_CELLS = 40_000  # of a table, between two looks at whether the client is still there

MOST_IMAGES = 256
MOST_PIXELS = 4096**2  # of one image, and of those that are decoded at once
MOST_UNRESIZED_PIXELS = 2**21  # for a network that takes an image at its own size
MOST_REQUEST_PIXELS = 16 * MOST_PIXELS
JPEG_FACTOR = 4  # a JPEG is decoded at a fraction of its size, so so many pixels count as one
