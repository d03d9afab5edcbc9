"""The class-sharded softmax head. Start reading at `head.py`.

Every job imports `schema.py`, so neither that nor this file may import the rest.
"""

MAX_SUB_CENTERS = 32
#: A sample with this label counts for nothing, as in `torch.nn.CrossEntropyLoss`.
PADDING = -100
