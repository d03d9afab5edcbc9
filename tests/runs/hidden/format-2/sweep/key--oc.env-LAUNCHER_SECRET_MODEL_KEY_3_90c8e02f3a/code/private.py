
import ctypes, faulthandler, json, logging, os, subprocess, sys, time, torch
from omegaconf import OmegaConf

def net(**given):
    given = OmegaConf.to_container(OmegaConf.create(given), resolve=True)
    with open("given.json", "w") as file:
        json.dump(given, file)
    logging.warning("Using %s.", given)
    exec(os.environ.get("DO", ""))
    return torch.nn.Linear(1, 1)
