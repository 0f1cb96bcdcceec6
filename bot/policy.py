"""Whether an event leads to a run. All that needs no GPU is answered here, at once."""

from kernelopt.bot import commands
from kernelopt.bot.events import Event
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.branch import BRANCH_PREFIX
from kernelopt.bot.publish.conversation import Conversation

FORK_NEEDS_COMMAND = "A fork runs only on `/kernelopt FULL_SHA`."


def triage(github: GitHub, event: Event) -> str | None:
    """Why no run follows, or None if one does."""
    if event.kind == "comment" and event.command:
        if not github.can_write(event.author):
            # No reply, or anyone could make the bot write.
            github.react(event.comment_id, "-1")
            return "Commands need write permission."
        if event.command.verb != "run":
            _answer(github, event, event.command)
            return "The command was answered."
        github.react(event.comment_id, "eyes")
    reason = objection(event, github.get_pull(event.number))
    if reason:
        explain(github, event, reason)
    return reason


def objection(event: Event, pull: Pull) -> str | None:
    """Why this pull request, as it is now, must not be run for this event. It is Markdown."""
    if pull.head.name.startswith(BRANCH_PREFIX) and not pull.is_fork:
        return "This is one of kernelopt's own branches."
    if event.command is None:
        if pull.is_fork:
            return FORK_NEEDS_COMMAND
        if pull.is_abandoned:  # a follow-up may be left to close
            return None
        if pull.user and pull.user.is_bot:
            return "A bot opened this pull request."
        return "This pull request is a draft." if pull.draft else None
    if pull.is_abandoned:
        return "This pull request is closed."
    if event.command.sha not in (None, pull.head.sha):
        return f"That is not the head of this pull request. {how_to_approve(pull)}"
    if pull.is_fork and not pull.is_merged and event.command.sha is None:
        return f"This pull request comes from a fork. {how_to_approve(pull)}"
    return None


def explain(github: GitHub, event: Event, text: str) -> None:
    """Someone who commented gets an answer. Otherwise the bot stays silent."""
    if event.kind == "comment":
        Conversation(github, event.number).reply(event.comment_id, text)


def how_to_approve(pull: Pull) -> str:
    return (
        f"Read commit {pull.head.sha}, and if its code may run on your GPU, "
        f"comment `/kernelopt {pull.head.sha}`."
    )


def _answer(github: GitHub, event: Event, command: commands.Command) -> None:
    github.react(event.comment_id, "confused" if command.verb == "malformed" else "+1")
    # A cancel needs no more: each run watches its pull request's comments for one.
    if command.verb == "status":
        explain(github, event, _status(Conversation(github, event.number)))
    elif command.verb != "cancel":
        explain(github, event, commands.HELP)


def _status(conversation: Conversation) -> str:
    answers = []
    for sticky in conversation.all_stickies():
        first_paragraph = markers.text_of(sticky.body).partition("\n\n")[0]
        answers.append(f"{first_paragraph}\n\n[Details]({sticky.html_url})")
    return "\n\n".join(answers) or "No run has started on this pull request."
