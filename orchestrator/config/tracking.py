"""The `tracking` section: where a run's metrics go, besides its own folder."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.fields import Real, Section, Text, one_of

TrackerName = Literal["tensorboard", "mlflow", "wandb"]

_ALIASES = {"w&b": "wandb", "weights & biases": "wandb", "weights and biases": "wandb", "tb": "tensorboard"}
_NOT_IN_A_WANDB_PROJECT = "/\\#?%:"
_MAX_TAG_LENGTH = 64  # W&B's limit


def _split_commas(value: Any) -> Any:
    """Read "a, b" as a list, since an override is easier to type without brackets."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value or []


def _holds_no_credentials(uri: str) -> str:
    if "@" in uri or "?" in uri:
        raise ValueError(
            "a URI must not hold credentials or a query, since it is logged and stored. Set MLFLOW_TRACKING_USERNAME "
            "and MLFLOW_TRACKING_PASSWORD, or put the whole URI in MLFLOW_TRACKING_URI."
        )
    if "://" not in uri and uri != "databricks":
        raise ValueError("give the server's address with its scheme, as in http://127.0.0.1:5000.")
    return uri


class TrackingConfig(Section):
    trackers: Annotated[
        list[Annotated[TrackerName, one_of("tensorboard", "mlflow", "wandb", aliases=_ALIASES)]],
        BeforeValidator(_split_commas),
        AfterValidator(lambda names: list(dict.fromkeys(names))),
    ] = Field(
        default=[],
        description="any of `tensorboard`, `mlflow` and `wandb`. `tracking: mlflow` and `tracking: [mlflow, wandb]` "
        "are short for this",
    )
    project: Text | None = Field(
        default=None,
        description="MLflow's experiment and W&B's project; without it, `MLFLOW_EXPERIMENT_NAME` or `WANDB_PROJECT`, "
        "or else `orchestrator`",
    )
    name: Text | None = Field(
        default=None, description="the run's or the search's name there; without it, the name of the output folder"
    )
    tags: Annotated[list[Annotated[Text, Field(max_length=_MAX_TAG_LENGTH)]], BeforeValidator(_split_commas)] = Field(
        default=[], description="labels for the run in MLflow and W&B"
    )
    mlflow_uri: Annotated[Text, AfterValidator(_holds_no_credentials)] | None = Field(
        default=None, description="the MLflow server; without it, `MLFLOW_TRACKING_URI`"
    )
    wandb_entity: Text | None = Field(
        default=None, description="the W&B user or team; without it, `WANDB_ENTITY`, or else your default"
    )
    wandb_offline: bool = Field(
        default=False, description="write W&B's run to disk, for `wandb sync`, as `WANDB_MODE=offline` also does"
    )
    wait_seconds: Annotated[Real, Field(ge=0, le=86_400)] = Field(
        default=10.0, description="the longest that the command waits for its trackers once training has ended"
    )

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, given: Any) -> Any:
        # With no tracker, the other settings go too, or `best.yaml`, which leaves defaults out, would be refused.
        trackers = given.get("trackers", "unsaid") if isinstance(given, dict) else given
        if trackers in (False, None, []) or str(trackers).lower() == "none":
            return {}
        return {"trackers": given} if isinstance(given, str | list) else given

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        # `tracking.project=x` replaces a `tracking: mlflow` in the file, which must not turn tracking off unseen.
        if self.model_fields_set and "trackers" not in self.model_fields_set:
            raise ValueError("say which trackers these settings are for, as in tracking.trackers=mlflow.")
        if "wandb" in self.trackers and set(self.project or "") & set(_NOT_IN_A_WANDB_PROJECT):
            raise ValueError(f"W&B takes none of {_NOT_IN_A_WANDB_PROJECT} in a project's name. Rename the project.")
        return self
