"""The keys of the config file as pydantic models, from which its JSON Schema is generated.

Every key may be absent or null. The defaults are those of `Config`, `Settings` and `Target`.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticKnownError
from yaml.constructor import SafeConstructor

from kernelopt.engine.config import values
from kernelopt.engine.config.document import IGNORED_PREFIX
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import AgentSettings, Settings, Target


def _from_text(parse: Callable[[str], object]) -> BeforeValidator:
    """Return a validator that converts a YAML scalar's text with `parse`."""

    def convert(value: object) -> object:
        if not isinstance(value, str):
            raise PydanticKnownError("string_type")
        try:
            return parse(value)
        except BadInput as error:
            raise ValueError(error) from None

    return BeforeValidator(convert)


def _parse_integer(text: str) -> int | str:
    digits = text.replace("_", "").replace(",", "")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else text


def _spelled(pattern: str, *types: str, **limits: Any) -> Any:
    """Return the JSON Schema of a value that is written as a matching string, or as `types`."""
    spelling: dict[str, Any] = {"type": ["string", *types], "pattern": f"^(?:{pattern})$"}
    return Field(json_schema_extra=spelling | limits)


def _between(minimum: int, maximum: int) -> Any:
    spelling: dict[str, Any] = {"type": ["integer", "string"], "pattern": r"^[\d_,]+$"}
    return Field(ge=minimum, le=maximum, json_schema_extra=spelling)


def _key(description: str, default: Any = None, **options: Any) -> Any:
    """Return an optional field. Its `default` is only shown by editors."""
    return Field(None, description=description, json_schema_extra={"default": default}, **options)


_ANY_CASE = _from_text(str.lower)
_DIGITS = _from_text(_parse_integer)
_BOOLEANS: dict[str, bool] = SafeConstructor.bool_values

Text = Annotated[str, _from_text(str)]
Boolean = Annotated[bool, _from_text(lambda text: _BOOLEANS.get(text.lower()))]
Duration = Annotated[
    float,
    _from_text(values.parse_duration),
    _spelled(rf"[\d.]+|{values.DURATION_PATTERN}", "number", exclusiveMinimum=0),
]
Speedup = Annotated[
    float,
    _from_text(values.parse_speedup),
    _spelled(
        values.SPEEDUP_PATTERN, "number", minimum=1, exclusiveMaximum=values.MIN_AMBIGUOUS_SPEEDUP
    ),
]
Percentage = Annotated[
    float, _from_text(values.parse_percentage), _spelled(values.PERCENTAGE_PATTERN)
]
ModelPath = Annotated[
    str, _from_text(lambda text: values.parse_model(text).name), _spelled(r".*\.py(?::[^:]+)?")
]
PythonFile = Annotated[str, _from_text(values.parse_python_file), _spelled(r".*\.py")]
Pattern = Annotated[str, _from_text(values.parse_pattern)]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, alias_generator=lambda name: name.replace("_", "-")
    )

    def given(self, *excluded: str) -> dict[str, Any]:
        """Return the keys that have a value, by field name."""
        return self.model_dump(exclude_none=True, exclude=set(excluded))


class Compile(Section, json_schema_extra={"not": {"required": ["mode", "options"]}}):
    mode: Annotated[CompileMode, _ANY_CASE] | None = _key("The `mode` of torch.compile.")
    dynamic: Boolean | None = _key("Whether torch.compile generates kernels for dynamic shapes.")
    fullgraph: Boolean | None = _key("Whether torch.compile refuses graph breaks.")
    options: dict[str, bool | int | float | str | None] | None = _key("Inductor's options.")

    @model_validator(mode="after")
    def _check_mode_or_options(self) -> "Compile":
        if self.mode and self.options is not None:
            raise ValueError("torch.compile takes `mode` or `options`, not both")
        return self


class TargetEntry(
    Section, json_schema_extra={"oneOf": [{"required": ["model"]}, {"required": ["command"]}]}
):
    model: ModelPath | None = _key("FILE.py:FACTORY, or FILE.py in KernelBench form.")
    command: Text | None = _key("A shell line whose kernels and compiled models are recorded.")
    train: Boolean | None = _key("Whether to optimize forward and backward.", Target.train)
    autocast: Annotated[Literal["bfloat16", "float16"], _ANY_CASE] | None = _key(
        "The dtype, if you call the model under torch.autocast."
    )
    compile: Compile | None = _key("The keywords that you pass to torch.compile.")
    paths: list[Pattern] | None = _key(
        "Further files whose changes reach it, as .gitignore patterns such as configs/**."
    )
    activate_in: PythonFile | None = _key(
        "A file that production imports, to get the activating line and the replacement folder."
    )

    @model_validator(mode="after")
    def _check_model_or_command(self) -> "TargetEntry":
        if bool(self.model) == bool(self.command):
            raise ValueError("a target needs exactly one of `model` and `command`")
        if self.command and self.activate_in:
            raise ValueError("`activate-in` is for a `model`: a command's own imports decide it")
        if self.command and "\xa0" in self.command:
            raise ValueError("`command` has a no-break space, at which a shell splits no words")
        return self


class AgentModels(Section):
    profiler: Text | None = _key("The LLM that reads a kernel's profile.")
    analyst: Text | None = _key("The LLM that names the bottleneck.")
    planner: Text | None = _key("The LLM that plans optimizations.")
    executor: Text | None = _key("The LLM that writes kernels.")
    summarizer: Text | None = _key("The LLM that writes lessons and explains the winner.")


class Llm(Section):
    model: Text | None = _key("The LLM at OPENAI_BASE_URL. Setting it turns on the agents.")
    models: AgentModels | None = _key("Other LLMs for single agents.")
    tokens: Annotated[int, _between(1_000, 10_000_000), _DIGITS] | None = _key(
        "The token budget of each target, sent and received.", AgentSettings.tokens
    )
    reply_tokens: Annotated[int, _between(16, 1_000_000), _DIGITS] | None = _key(
        "The maximum length of one reply, in tokens.", AgentSettings.reply_tokens
    )
    rounds: Annotated[int, _between(1, 50), _DIGITS] | None = _key(
        "The maximum number of rounds of planning and writing kernels.", AgentSettings.rounds
    )
    plans: Annotated[int, _between(1, 8), _DIGITS] | None = _key(
        "The maximum number of plans in each round.", AgentSettings.plans
    )
    reasoning_effort: Annotated[ReasoningEffort, _ANY_CASE] | None = _key(
        "How long a reasoning model thinks. By default, the endpoint decides."
    )
    timeout_s: Duration | None = _key(
        "The time limit of one request, with its retries.", AgentSettings.timeout_s, alias="timeout"
    )

    @model_validator(mode="after")
    def _check_fallback_model(self) -> "Llm":
        if self.models and self.models.given() and not self.model:
            raise ValueError("`llm` needs a `model`, for the agents that `models` leaves out")
        return self


class ConfigFile(Section, title="kernelopt.yml"):
    targets: list[TargetEntry] | None = _key("The models and commands to optimize.")
    library_calls: Annotated[Literal["keep", "compete"], _ANY_CASE] | None = _key(
        "Whether cuBLAS, cuDNN and attention calls stay, or Triton kernels compete with them.",
        Settings.library_calls,
    )
    min_speedup: Speedup | None = _key(
        "The smallest gain that is worth a change, such as 1.03, 3% or 2x.", Settings.min_speedup
    )
    max_memory_growth: Percentage | None = _key(
        "How much a change may add to peak GPU memory.", f"{Settings.max_memory_growth:.0%}"
    )
    algebra: Boolean | None = _key("Whether `compete` may reorder a computation.", Settings.algebra)
    budget_s: Duration | None = _key(
        "How long the whole run may take, such as 90s or 10m.", Settings.budget_s, alias="budget"
    )
    llm: Llm | None = _key("The LLM agents that write further kernels.")
    skip_label: Text | None = _key(
        "The bot leaves pull requests with this label alone.", values.Config.skip_label
    )
    blocking: Boolean | None = _key(
        "Whether the bot's check fails when a model could not be run.", values.Config.blocking
    )
    compare: Boolean | None = _key(
        "Whether a pull request is timed against its merge base.", values.Config.compare
    )
    search: Boolean | None = _key(
        "Whether a pull request is searched for faster kernels.", values.Config.search
    )
    max_slowdown: Percentage | None = _key(
        "How much slower than its base a pull request may be before the check fails, such as 5%."
    )


def build_json_schema() -> dict[str, Any]:
    """Return the config's JSON Schema, in the draft that most editors support."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **ConfigFile.model_json_schema(),
        "type": ["object", "null"],  # a file of comments is a valid config
        "patternProperties": {f"^{IGNORED_PREFIX}": {"description": "A place for YAML anchors."}},
    }
