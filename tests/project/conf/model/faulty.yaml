_target_: mine.Faulty
widths: [4]
embedding_size: 8
dropout: 0.0
