_target_: mine.Moody
mood: calm
delay: 0.0
