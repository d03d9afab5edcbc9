"""The class-sharded softmax head. Every job reads its `schema`, which imports no more of it."""

MAX_SUB_CENTERS = 32
