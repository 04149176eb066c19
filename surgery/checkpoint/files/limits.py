"""How large an input may be. Real checkpoints stay far below each limit; docs/format.md lists them."""

HEADER_BYTES = 16 << 20
CONFIG_BYTES = 8 << 20
VOCABULARY_BYTES = 128 << 20  # any JSON file of a component that is only copied
RECIPE_BYTES = 256 << 10
NESTING = 32
TENSORS = 50_000
MODULES = 50_000
SHARDS = 1_000
BLOCKS = 256  # of one kind
ALL_BLOCKS = 1_024
DIMENSION = 1 << 20
IGNORE_PATTERNS = 4_096
COMPONENT_FILES = 10_000
