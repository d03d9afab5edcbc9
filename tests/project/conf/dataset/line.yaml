_target_: mine.Line
