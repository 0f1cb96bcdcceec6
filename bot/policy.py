"""Decides whether an event leads to a run, and answers at once all that needs no GPU."""

from dataclasses import dataclass

from kernelopt.bot import commands
from kernelopt.bot.events import Event
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.branch import BRANCH_PREFIX
from kernelopt.bot.publish.conversation import Conversation


@dataclass(frozen=True)
class DidNotRun:
    reason: str  # Markdown
    exit_code: int = 0
    awaits_approval: bool = False  # it is a fork, which a writer's command would run


UNAPPROVED_FORK = DidNotRun("A fork runs only on `/kernelopt FULL_SHA`.", awaits_approval=True)


def triage(github: GitHub, event: Event) -> DidNotRun | None:
    """Answer any command that needs no GPU. Return None if a run must follow."""
    if event.kind == "comment" and event.command:
        if not github.can_write(event.author):
            # No reply, or anyone could make the bot write.
            github.react(event.comment_id, "-1")
            return DidNotRun("Commands need write permission.")
        if event.command.verb != "run":
            _answer(github, event, event.command)
            return DidNotRun("The command was answered.")
        github.react(event.comment_id, "eyes")
    return check(github, event, github.get_pull(event.number))


def check(github: GitHub, event: Event, pull: Pull) -> DidNotRun | None:
    """Decline a pull request that, as it is now, must not be run for this event."""
    if pull.head.name.startswith(BRANCH_PREFIX) and not pull.is_fork:
        return decline(github, event, "This is one of kernelopt's own branches.")
    if event.command is None:
        if pull.is_fork:
            return UNAPPROVED_FORK
        if pull.is_abandoned:  # a follow-up may be left to close
            return None
        if pull.user and pull.user.is_bot:
            return DidNotRun("A bot opened this pull request.")
        return DidNotRun("This pull request is a draft.") if pull.draft else None
    if pull.is_abandoned:
        return decline(github, event, "This pull request is closed.")
    hint = explain_approval(pull)
    if event.command.sha not in (None, pull.head.sha):
        return decline(github, event, f"That is not the head of this pull request. {hint}")
    if pull.is_fork and not pull.is_merged and event.command.sha is None:
        return decline(github, event, f"This pull request comes from a fork. {hint}")
    return None


def decline(github: GitHub, event: Event, reason: str) -> DidNotRun:
    """Give the reason to whoever commented. On any other event, the bot stays silent."""
    if event.kind == "comment":
        Conversation(github, event.number).reply(event.comment_id, reason)
    return DidNotRun(reason)


def explain_approval(pull: Pull) -> str:
    return (
        f"Read commit {pull.head.sha}, and if its code may run on your GPU, "
        f"comment `/kernelopt {pull.head.sha}`."
    )


def _answer(github: GitHub, event: Event, command: commands.Command) -> None:
    github.react(event.comment_id, "confused" if command.verb == "malformed" else "+1")
    # A cancel needs no more: each run watches its pull request's comments for one.
    if command.verb != "cancel":
        conversation = Conversation(github, event.number)
        text = _format_status(conversation) if command.verb == "status" else commands.HELP
        conversation.reply(event.comment_id, text)


def _format_status(conversation: Conversation) -> str:
    answers = []
    for sticky in conversation.list_all_stickies():
        first_paragraph = markers.strip(sticky.body).partition("\n\n")[0]
        answers.append(f"{first_paragraph}\n\n[Details]({sticky.html_url})")
    return "\n\n".join(answers) or "No run has started on this pull request."
