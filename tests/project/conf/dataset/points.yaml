_target_: mine.Points
size: 96
