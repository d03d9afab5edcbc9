_target_: own_data.Identity
