"""Runs the snippets of the docs, on data with the fault that each of them is about.

A test selects a snippet by a fragment of its code, so a page can add snippets, reorder them and rename its headings.
"""

import math
import re
from dataclasses import astuple
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.fabric import Fabric
from tests_pytorch.helpers.faults import (
    FaultSchedule,
    assert_results_match,
    compute_reference,
    distribute_faults,
    fit_schedule,
)
from tests_pytorch.helpers.ranks import TIMEOUT, create_test_trainer, run_on_ranks

ROOT = Path(__file__).parents[2]


def read_snippet(page, fragment, language="python"):
    """Returns the first code block of `page` that contains `fragment`."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    matching_blocks = [block for block in blocks if fragment in block]
    assert matching_blocks, f"No {language} block of {page} contains {fragment!r}."
    return matching_blocks[0]


def read_guide_example():
    """Returns the snippet that defines `policy` and `Model`, which the recipes of the other pages extend."""
    return read_snippet("docs/guide.md", "class Model")


def execute_snippets(*blocks):
    namespace = {}
    for block in blocks:
        exec(block, namespace)  # noqa: S102
    return namespace


def create_valid_batch():
    return torch.randn(4, 4), torch.tensor([0, 1, 2, 0])


def create_ctc_batch(target_length):
    return (
        torch.randn(3, 2, 4),
        torch.ones(2, 4, dtype=torch.long),
        torch.tensor([3, 3]),
        torch.tensor([1, target_length]),
    )


def create_batch_with_nan_sample():
    inputs, labels = create_valid_batch()
    inputs[1, 1] = math.nan
    return inputs, labels


def fit_on_two_ranks(model, valid_batch, invalid_batch, **options):
    """Trains two batches per rank, of which rank 1's second is `invalid_batch`. Returns the three counts."""
    trainer = create_test_trainer(2, **options)
    trainer.fit(model, DataLoader([valid_batch, invalid_batch if trainer.local_rank else valid_batch], batch_size=None))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return astuple(trainer.invalid_loss_stats)


EMPTY_BATCH = (torch.zeros(0, 4), torch.zeros(0, dtype=torch.long))


@pytest.mark.parametrize(
    ("page", "fragment", "valid_batch", "invalid_batch", "invalid"),
    [
        ("docs/guide.md", "class Model", create_valid_batch(), create_batch_with_nan_sample(), 1),
        ("docs/guide.md", "len(labels) == 0", create_valid_batch(), EMPTY_BATCH, 1),
        (
            "docs/guide.md",
            "labels != -100",
            create_valid_batch(),
            (create_valid_batch()[0], torch.full((4,), -100)),
            1,
        ),
        ("docs/data.md", "isfinite()", create_valid_batch(), create_batch_with_nan_sample(), 0),
        ("docs/data.md", "self.current_epoch", create_valid_batch(), create_valid_batch(), 1),
        ("docs/data.md", "ctc_loss", create_ctc_batch(1), create_ctc_batch(4), 0),
        ("upstream/copy-step-outputs/description.md", "", create_valid_batch(), create_valid_batch(), 0),
        ("upstream/proposal.md", "", create_valid_batch(), create_batch_with_nan_sample(), 1),
    ],
)
def test_recipe(page, fragment, valid_batch, invalid_batch, invalid):
    def job():
        namespace = execute_snippets(read_guide_example(), read_snippet(page, fragment))
        model = type(
            "Recipe", (namespace["Model"],), {key: namespace[key] for key in namespace.keys() & {"training_step"}}
        )()
        return fit_on_two_ranks(model, valid_batch, invalid_batch, invalid_loss_strategy=namespace["policy"])

    assert run_on_ranks(2, job) == [(invalid, 0, invalid)] * 2


def create_label_checking_loader(namespace):
    """Sample 2 has a label that the model does not know."""
    dataset = namespace["CheckedDataset"](torch.randn(8, 4), torch.tensor([0, 1, 7, 2, 0, 1, 2, 0]))
    return DataLoader(dataset, batch_size=2)


@pytest.mark.parametrize("loop", ["automatic", "gan", "fabric"])
def test_policies_to_copy_survive_a_label_out_of_range(loop):
    def job():
        namespace = execute_snippets(
            read_guide_example(),
            read_snippet("docs/guide.md", "own_loop_policy ="),
            read_snippet("docs/guide.md", "class CheckedDataset"),
            read_snippet("docs/own-loop.md", "class GAN"),
        )
        policy = namespace["policy" if loop == "automatic" else "own_loop_policy"]
        if loop != "fabric":
            trainer = create_test_trainer(1, invalid_loss_strategy=policy)
            trainer.fit(namespace["GAN" if loop == "gan" else "Model"](), create_label_checking_loader(namespace))
            return trainer.invalid_loss_stats.dropped_samples
        fabric = Fabric(accelerator="cpu", invalid_loss_strategy=policy)
        net = torch.nn.Linear(4, 3)
        model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
        for inputs, labels in fabric.setup_dataloaders(create_label_checking_loader(namespace)):
            fabric.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
        return fabric.invalid_loss_stats.dropped_samples

    assert run_on_ranks(1, job) == [1]


@pytest.mark.parametrize(
    ("page", "fragment", "expected_output"),
    [("docs/guide.md", "trainer.fit(", ["1", "4"]), ("docs/data.md", "class Files", ["1"])],
)
def test_example_prints_its_commented_values(page, fragment, expected_output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    execute_snippets(read_guide_example(), read_snippet(page, fragment))
    assert capsys.readouterr().out.split()[-len(expected_output) :] == expected_output


@pytest.mark.parametrize("page", ["docs/preemption.md", "docs/checkpoints.md"])
def test_example_finds_its_checkpoint_when_it_runs_again(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = read_snippet(page, "trainer.fit(")
    assert execute_snippets(example)["trainer"].ckpt_path is None
    assert Path(execute_snippets(example)["trainer"].ckpt_path).name == "last.ckpt"


def test_resuming_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = execute_snippets(read_snippet("docs/resuming.md", "assert torch.equal"))
    # Without its saved state, the same checkpoint leads to other weights.
    hook = execute_snippets(read_snippet("docs/resuming.md", "def on_load_checkpoint"))["on_load_checkpoint"]
    namespace["BoringModel"] = type("InexactModel", (namespace["BoringModel"],), {"on_load_checkpoint": hook})
    namespace["train_model"]("inexact", max_steps=10)
    with pytest.warns(UserWarning, match="You're resuming from a checkpoint"):
        weight = namespace["train_model"]("inexact", max_steps=30)
    assert not torch.equal(weight, namespace["resumed"])


def test_readme_example():
    example = read_snippet("README.md", "trainer.fit(")
    assert read_snippet("docs/index.md", "trainer.fit(") == example
    construction, _ = example.split("trainer.fit(")  # `fit` would train without an end, and on all GPUs
    trainer = execute_snippets(construction)["trainer"]
    assert {type(callback).__name__ for callback in trainer.checkpoint_callbacks} == {
        "OnExceptionCheckpoint",
        "ModelCheckpoint",
    }


def test_version_example(capsys):
    execute_snippets(read_snippet("docs/differences.md", "__version__"))
    assert "+invalidloss." in capsys.readouterr().out


def test_read_timeout_example():
    assert execute_snippets(read_snippet("docs/data.md", "read_timeout="))["timeout_policy"].read_timeout == 60


def test_fabric_loop():
    def job():
        return astuple(
            execute_snippets(read_snippet("docs/own-loop.md", "fabric.launch()"))["fabric"].invalid_loss_stats
        )

    assert run_on_ranks(1, job) == [(1, 0, 1)]


def test_gan():
    gan = execute_snippets(read_snippet("docs/own-loop.md", "class GAN"))["GAN"]
    assert (
        run_on_ranks(
            2, lambda: fit_on_two_ranks(gan(), create_valid_batch(), EMPTY_BATCH, ddp={"find_unused_parameters": True})
        )
        == [(1, 1, 0)] * 2
    )


def test_filter_infinite():
    namespace = execute_snippets(read_guide_example(), read_snippet("docs/logging.md", "filter_infinite=True"))
    model = type("Validating", (namespace["Model"],), {"validation_step": namespace["validation_step"]})()
    batches = DataLoader([create_valid_batch(), (create_valid_batch()[0], torch.zeros(4))], batch_size=None)
    assert create_test_trainer(1).validate(model, batches, verbose=False)[0]["recall"] in (0, 1)


def test_diagnosis(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning.pytorch._logger.handlers", [caplog.handler])
    page = "docs/diagnosis.md"
    script = read_snippet(page, "class Length") + read_snippet(page, "explain(path")
    Path("train.py").write_text(script, "utf-8")
    exec(compile(script, "train.py", "exec"), {})  # noqa: S102
    announcement = read_snippet(page, "`InvalidBatchRecorder` saved", "text")
    report = read_snippet(page, "operation:", "text")
    assert " ".join(announcement.split()) in caplog.messages
    assert capsys.readouterr().out.endswith(report)


def test_divergence():
    namespace = execute_snippets(read_guide_example(), read_snippet("docs/divergence.md", "[DivergenceRollback("))

    class WeightCorruptingModel(namespace["Model"]):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.net.bias.data.fill_(math.nan)

    model = WeightCorruptingModel()
    trainer = create_test_trainer(1, callbacks=namespace["trainer"].callbacks[:1])
    with pytest.warns(UserWarning, match="has diverged"):
        trainer.fit(model, DataLoader([create_valid_batch()] * 3, batch_size=None))
    assert model.net.bias.isfinite().all()


def test_links():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("upstream/**/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_settings_as_text(monkeypatch):
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    name, mapping = re.findall(r'export LT_INVALID_LOSS_STRATEGY="?([^"\n]+)', page)
    prefix = "trainer:\n  invalid_loss_strategy:\n"
    config = read_snippet("docs/reference.md", prefix, "yaml").removeprefix(prefix)
    namespace = execute_snippets(read_guide_example())
    for setting in (name, mapping, dedent(config)):
        monkeypatch.setenv("LT_INVALID_LOSS_STRATEGY", setting)
        trainer = create_test_trainer(1, accumulate_grad_batches=2)
        trainer.fit(
            namespace["Model"](), DataLoader([create_valid_batch(), create_batch_with_nan_sample()], batch_size=None)
        )
        assert astuple(trainer.invalid_loss_stats) == (1, 0, 1)


def test_new_hook():
    namespace = execute_snippets(read_snippet("docs/architecture.md", "class _HighLosses"))
    fabric = Fabric(accelerator="cpu", invalid_loss_strategy="never_skip")
    net = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
    guard = fabric._invalid_loss_guard.loop.guard
    guard.hooks.register(namespace["_HighLosses"](guard.context))
    for loss in (0.0, 2000.0):
        fabric.backward(model(torch.ones(4)).sum() + loss)
        optimizer.step()
    assert dict(fabric.invalid_loss_stats.by_reason) == {"spike": 1}


def test_third_party_strategy():
    namespace = execute_snippets(read_snippet("docs/architecture.md", "class AveragingStrategy"))
    schedule = FaultSchedule("never_skip", distribute_faults("none"), window_size=2)
    results = run_on_ranks(
        2, lambda: fit_schedule(schedule, accelerator="cpu", strategy=namespace["AveragingStrategy"](timeout=TIMEOUT))
    )
    assert_results_match(results, run_on_ranks(1, lambda: compute_reference(schedule))[0])
