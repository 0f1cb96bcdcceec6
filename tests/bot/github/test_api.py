"""GitHub on a bad day, and as an App sees it."""

import time
from dataclasses import replace

import pytest

from kernelopt.bot.pipeline import watch
from kernelopt.bot.publish import markers
from kernelopt.bot.publish.branch import CREATION_SETTING
from tests.support import fake_github, openapi, recorded, standin
from tests.support.bot import Bot
from tests.support.fake_github import APP_LOGIN
from tests.support.project import BOT, READER, WRITER


def assert_published_once(project, repo, number):
    [follow_up] = project.follow_ups(number)
    assert f"#{follow_up['number']}" in project.sticky(number)
    assert sum(author not in (READER, WRITER) for _, author, _ in repo.created_comments) == 1
    assert [check["status"] for check in repo.checks.values()] == ["completed"]


def test_the_spec_check_finds_wrong_requests():
    create = openapi.operation("POST", "/repos/a/b/check-runs")
    assert not create.request_faults({}, {"name": "a", "head_sha": "b"})
    assert create.request_faults({}, {"name": "a"})
    assert create.request_faults({}, {"name": "a", "head_sha": "b", "colour": "red"})
    assert openapi.operation("GET", "/repos/a/b/pulls").request_faults({"state": "merged"}, None)
    assert openapi.operation("DELETE", "/repos/a/b/pulls/1") is None


@pytest.mark.parametrize("after_it_worked", [False, True])
def test_a_5xx_on_each_write_doubles_nothing(project, fake, bot, repo, after_it_worked):
    number = project.propose()
    for write in ("POST .*/comments$", "POST .*/pulls$", "POST .*/check-runs$", "PATCH"):
        fake.fail(write, 502, after_it_worked=after_it_worked)

    bot.sees(number)

    assert_published_once(project, repo, number)
    assert not any(fault.times for fault in fake.injected)


def test_a_push_whose_answer_is_lost_counts(project, fake, bot, repo):
    number = project.propose()
    fake.fail("POST .*receive-pack", 502, after_it_worked=True)

    bot.sees(number)

    assert_published_once(project, repo, number)


def test_an_outage_during_the_search_does_not_end_it(project, fake, bot, repo):
    def outage():
        fake.fail("GET", 503)
        time.sleep(0.2)  # so that the next line of progress looks at GitHub

    number = project.propose()
    bot.meanwhile = outage

    bot.sees(number)

    assert_published_once(project, repo, number)


def test_the_403_on_creating_pull_requests_names_the_setting_and_links(project, fake, bot):
    number = project.propose("fix/#1")
    message = "GitHub Actions is not permitted to create or approve pull requests."
    fake.fail("POST .*/pulls$", 403, message)

    assert bot.sees(number).exit_code == 0

    assert CREATION_SETTING in project.sticky(number)
    assert f"/compare/fix/%231...kernelopt/pr-{number}?expand=1" in project.sticky(number)
    assert project.patch_on(f"kernelopt/pr-{number}")[1] == recorded.patch()
    assert "```diff" in project.sticky(number)


def test_writes_follow_a_repository_that_is_renamed_during_the_run(project, fake, bot, repo):
    number = project.propose()
    bot.meanwhile = lambda: fake.rename(project.repository, f"{WRITER}/renamed")

    assert bot.sees(number).exit_code == 0

    assert_published_once(project, repo, number)


@pytest.mark.slow
def test_on_gitea_a_repository_is_renamed_during_the_run(on_gitea, tmp_path):
    def rename():
        new = on_gitea.api("PATCH", "", name=f"{on_gitea.name}-renamed")
        on_gitea.name, on_gitea.repository = new["name"], new["full_name"]

    number, bot = on_gitea.propose(), Bot(on_gitea, tmp_path)
    bot.environment["GITHUB_API_URL"] = on_gitea.forge.api_url  # the proxy follows redirects
    bot.meanwhile = rename

    step = bot.sees(number)

    assert step.outputs["follow-up"] == on_gitea.follow_ups(number)[0]["html_url"], step.summary
    assert "its report are in" in on_gitea.sticky(number)


def test_a_redirect_to_another_server_is_neither_followed_nor_a_success(project, fake, bot):
    number = project.propose()
    with fake_github.start(fake.root / "other") as other:
        fake.fail("POST .*/pulls$", 307, "Moved", {"Location": f"{other.api_url}/app"})
        step = bot.sees(number)

    assert (step.outputs["follow-up"], other.faults) == ("", [])
    assert "another server" in project.sticky(number)


def test_polling_a_quiet_pull_request_is_one_free_request(project, fake, bot):
    def engine(job, directory, progress):
        for poll in range(6):
            time.sleep(watch.POLL_S)
            progress("measuring")
            if poll == 0:  # the first one finds the bot's own comment
                del fake.requests[:], fake.not_modified[:]
        seen.extend([fake.requests[:], fake.not_modified[:]])
        standin.write_run(directory, job.head_sha)

    number, seen, bot.engine = project.propose(), [], engine

    bot.sees(number)

    assert seen == [[f"GET /repos/{project.repository}/pulls/{number}"] * 5] * 2


def test_a_token_that_may_not_write_checks_still_publishes(project, fake, bot, repo):
    number = project.propose()
    fake.fail("POST .*/check-runs", 403, "You must authenticate via a GitHub App.")

    bot.sees(number)

    assert (len(project.follow_ups(number)), repo.checks) == (1, {})


def test_the_sticky_comment_is_found_on_a_later_page(project, fake, bot, repo):
    fake.checks_answers = False  # for speed: the requests are still checked
    number = project.propose()
    for _ in range(205):
        repo.create_comment(number, READER, "+1")
    bot.sees(number)

    project.push("topic")
    bot.sees(number, "synchronize")

    assert [author for _, author, _ in repo.created_comments].count(BOT) == 1
    assert project.tip("topic") in project.sticky(number)


def test_two_sticky_comments_from_a_race_become_one(project, bot, repo):
    number = project.propose()
    for _ in range(2):
        repo.create_comment(number, BOT, markers.mark(markers.Sticky("0" * 40, "running"), ""))

    bot.sees(number)

    assert len(project.bot_comments(number)) == 1


def test_an_app_mints_a_new_token_when_one_ends_without_warning(project, fake, bot, repo, as_app):
    number = project.propose()
    bot.meanwhile = fake.app_tokens.clear

    bot.sees(number)

    assert_published_once(project, repo, number)
    assert project.follow_ups(number)[0]["user"]["login"] == APP_LOGIN
    assert sum(line.endswith("/access_tokens") for line in fake.requests) == 2


def test_an_app_renews_its_token_before_the_hour_is_over(project, fake, bot, repo, as_app):
    number = project.propose()
    fake.app_token_life_s = 10  # PyGithub renews 20 s early

    bot.sees(number)

    assert_published_once(project, repo, number)
    assert len(fake.app_tokens) > 2


def test_a_report_too_large_for_github_is_cut(project, bot, repo):
    result = recorded.result()
    [first, *_] = result.improved
    many = [replace(first, name=f"{i}" * 60, path=f"{'é' * 200}/{i}.py") for i in range(120)]
    huge = replace(result, targets=tuple(many))
    bot.engine = lambda job, directory, _: standin.write_run(directory, job.head_sha, huge)
    number = project.propose()

    bot.sees(number)

    assert_published_once(project, repo, number)
    body = project.follow_ups(number)[0]["body"]
    assert "left out for length" in body
    assert body.count("<details>") == body.count("</details>")
    assert markers.read(markers.Offer, body).sha == project.tip("topic")
