_target_: hydra_plugins.climber.Climber
