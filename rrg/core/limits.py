"""The largest inputs accepted. Each is checked before the memory for it is allocated."""

MAX_PIXELS = 64_000_000  # radiographs reach 15 megapixels
MAX_IMAGE_BYTES = 512 * 2**20
MAX_TABLE_BYTES = 2 * 2**30  # manifests, annotation and prediction files
MAX_REPORT_CHARS = 20_000
MAX_TOKENS = 512  # of a generated report
MAX_BEAM = 16
MAX_PREFERENCES = 1_001  # in one grid or one call
