"""A third-party sweeper, which needs each job's return value."""

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class Climber(Sweeper):
    def setup(self, *, hydra_context, task_function, config):
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments):
        (job,) = self.launcher.launch([[*arguments, "optimizer.lr=0.02"]], initial_job_idx=0)
        print(f"returned {job.return_value}")
