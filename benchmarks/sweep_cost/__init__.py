"""What a sweep of many short jobs costs here, and in Lightning under Hydra's launchers."""
