"""The options of the `tracker` group."""

from launcher.config.schema.root import Tracker
from trainers.schema.base import option, setting


@option("tracker/tensorboard")
class TensorBoard(Tracker):
    pass


@option("tracker/wandb")
class WeightsAndBiases(Tracker):
    entity: str | None = setting("The W&B user or team. Default: that of your W&B account.")
    project: str | None = setting("The W&B project to log to.")


@option("tracker/mlflow")
class MLflow(Tracker):
    extra = "mlflow"
    uri: str | None = setting(
        "The MLflow server or database. Default: $MLFLOW_TRACKING_URI, or sqlite:///mlflow.db."
    )
    experiment: str | None = setting(
        "The MLflow experiment, which is created if needed. Default: $MLFLOW_EXPERIMENT_NAME, or "
        "Default."
    )
