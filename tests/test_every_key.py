"""No key is accepted and ignored: under each option that has it, another value trains otherwise."""

import re
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
import torch

from launcher.config.compose import Composer
from launcher.config.families import FAMILY_OF
from launcher.config.library import built_in_options
from launcher.config.schema import KEYS, PARTS
from launcher.config.tree import leaves, select
from launcher.jobs import build
from trainers.world import World

SMALL = {
    "trainer.duration": "6steps",
    "trainer.batch_size": 4,
    "dataset.num_classes": 21,
    "dataset.samples_per_class": 3,
    "dataset.num_samples": 300,
    "dataset.image_size": 8,
    "scheduler.warmup": 1,
}
#: What else a key needs, to matter within a few steps.
NEEDS = {
    "amp.backoff": "amp.init_scale=1e7",
    "amp.growth_factor": "amp.growth_interval=1",
    "amp.max_scale": "amp.growth_interval=1",
    "amp.dynamic": "amp.growth_interval=1",
    "optimizer.amsgrad": "optimizer.betas=[0.5,0.1]",
    "optimizer.no_decay": "optimizer.weight_decay=0.1",
    "scheduler=exponential": "scheduler.every=2",
    "scheduler=constant scheduler.min_lr": "scheduler.start_step=4",
    "scheduler=inverse_sqrt scheduler.min_lr": "scheduler.start_step=4",
    "dataset.augment.freq_width": "dataset.augment.freq_masks=2",
    "dataset.augment.time_width": "dataset.augment.time_masks=2",
    "model=timm": "model.name=test_resnet model.pretrained=false",
}
#: Another value, where half of the default is none.
OTHER = {
    "amp.force_fp32": "[embed]",
    "amp.max_scale": "2048",
    "amp.growth_factor": "3",
    "amp.growth_interval": "1",
    "amp.backoff_interval": "2",
    "optimizer.betas": "[0.7,0.7]",
    "optimizer.eps": "0.1",
    "optimizer.no_decay": "[*weight]",
    "scheduler.warmup": "3",
    "scheduler.hold": "2",
    "scheduler.every": "1",
    "scheduler.min_lr": "0.009",
    "scheduler.boundaries": "[2]",
    "scheduler.start_step": "1",
    "scheduler.d_model": "64",
    "scheduler.reference_batch": "512",
    "head.dtype": "bf16",
    "head.sample_rate": "1",
    "loss.margin": "1.2",
    "dataset.channels": "1",
    "dataset.augment.freq_masks": "2",
    "dataset.augment.time_masks": "2",
    "dataset.holdout": "0.3",
    "dataset.samples_per_class": "4",
    "model.embedding_size": "5",
    "model.blocks": "2",
    "model.widths": "[6,6,6]",
    "model.kernels": "[3,3,3]",
    "model.moving_average": "3",
}
#: Keys that leave a short run's numbers alone, or need files, and a test of each one's effect.
ELSEWHERE = {
    "amp.force_half": "force_lists_set_the_dtype",
    "amp.level": "half_precision_computes_in_half_and_tracks_fp32",
    "checkpoint.every": "weights_come_from_a_folders_highest_step",
    "checkpoint.keep": "only_the_newest_are_kept",
    "cluster.account": "resources_follow_the_trainer",
    "cluster.cpus": "resources_follow_the_trainer",
    "cluster.gpus": "resources_follow_the_trainer",
    "cluster.grace": "resources_follow_the_trainer",
    "cluster.memory": "resources_follow_the_trainer",
    "cluster.options": "resources_follow_the_trainer",
    "cluster.partition": "a_refusal_by_sbatch_is_passed_on",
    "cluster.time": "resources_follow_the_trainer",
    "dataset.augment.crop": "only_training_is_cropped_by_its_keys_and_at_full_resolution",
    "dataset.center_crop": "resizing_matches_torchvision_as_the_export_describes_it",
    "dataset.columns": "pairs_get_the_inputs_and_the_loss_of_transformers",
    "dataset.date_format": "settings_settle_what_is_ambiguous",
    "dataset.decimal": "settings_settle_what_is_ambiguous",
    "dataset.label_column": "pairs_get_the_inputs_and_the_loss_of_transformers",
    "dataset.label_file": "lists_and_their_folders_are_found",
    "dataset.max_damaged": "skipping_is_the_same_with_workers_and_across_a_resume",
    "dataset.name": "each_glue_layout",
    "dataset.packed": "packed_files_are_read_if_said_to_be",
    "dataset.path": "an_image_folder_with_targets_and_a_test_set",
    "dataset.regression": "pairs_get_the_inputs_and_the_loss_of_transformers",
    "dataset.splits": "splits_follow_each_other_and_look_back",
    "dataset.test_path": "an_image_folder_with_targets_and_a_test_set",
    "dataset.time_column": "a_column_that_counts_rows_can_stand_in_for_dates_with_gaps",
    "dataset.val_path": "the_holdout_is_apart_from_training_and_yields_to_validation_data",
    "eval.every": "early_stopping_keeps_the_best_weights",
    "eval.flip": "flip_follows_the_augmentation_unless_set",
    "eval.images": "an_image_folder_with_targets_and_a_test_set",
    "eval.targets": "an_image_folder_with_targets_and_a_test_set",
    "fork_from": "a_fork_continues_the_state_and_prints_its_changes",
    "head.backend": "the_command_trains_with_the_kernels",
    "head.workspace_mb": "accumulated_steps_stay_within_the_workspace",
    "log.every": "the_schedule_advances_once_per_step",
    "log.level": "seeds_decide_the_run_and_a_saved_config_repeats_it",
    "log.memory": "the_run_folder",
    "log.ranks": "three_ranks_resume_bit_for_bit",
    "model.checkpointing": "checkpointing_keeps_less_and_changes_nothing",
    "model.config": "a_configuration_file_builds_its_model",
    "model.lower_case": "lower_case_overrules_the_tokenizer_and_is_saved",
    "model.name": "pretrained_weights_load_as_fp32_and_the_new_ones_are_named",
    "model.pretrained": "pretrained_loads_timms_weights",
    "model.tokenizer": "a_sentencepiece_file_splits_as_sentencepiece_does",
    "name": "the_run_folder",
    "objective.mode": "the_objectives_mode_picks_the_best",
    "objective.name": "the_objective_can_be_any_score",
    "output_dir": "the_run_folder",
    "seed": "seeds_decide_the_run_and_a_saved_config_repeats_it",
    "sweep.paired": "paired_lists_advance_together",
    "sweep.parallel": "side_by_side_jobs_get_their_own_gpus_and_cores",
    "sweep.trials": "a_search_prunes_resumes_and_keeps_its_study",
    "task.group_by_length": "grouping_by_length_saves_padding",
    "task.max_answer_tokens": "the_answer_is_the_best_span_of_any_window",
    "task.max_tokens": "windows_cover_the_passage_and_point_to_the_answer_where_it_is_whole",
    "task.no_answer_threshold": "the_answer_is_the_best_span_of_any_window",
    "task.stride": "windows_cover_the_passage_and_point_to_the_answer_where_it_is_whole",
    "tracker.wandb.entity": "a_crashed_run_continues_as_the_same_wandb_run",
    "tracker.wandb.project": "a_crashed_run_continues_as_the_same_wandb_run",
    "trainer.accumulate": "the_schedule_advances_once_per_step",
    "trainer.batch_size": "durations",
    "trainer.channels_last": "the_settings_for_cuda_reach_torch",
    "trainer.clip_norm": "clipping_spares_the_centers",
    "trainer.compile": "a_compiled_model_trains_as_the_plain_one_does",
    "trainer.deterministic": "the_settings_for_cuda_reach_torch",
    "trainer.device": "a_resume_notices_when_auto_becomes_something_else",
    "trainer.devices": "ranks_and_accumulation_equal_one_big_batch",
    "trainer.duration": "durations",
    "trainer.memory_fraction": "the_settings_for_cuda_reach_torch",
    "trainer.nodes": "two_nodes_share_one_dated_folder",
    "trainer.patience": "early_stopping_keeps_the_best_weights",
    "trainer.rendezvous": "two_nodes_share_one_dated_folder",
    "trainer.stop_after": "a_paused_run_continues_bit_for_bit",
    "trainer.workers": "a_users_random_transforms_resume_with_any_worker_count",
    "weights": "weights_come_from_a_folders_highest_step",
}
#: Options that differ from a walked one only in size or defaults, or that need files.
NOT_WALKED = {
    *("iresnet34", "iresnet50", "iresnet100", "quartznet15x5", "custom", "auto"),
    *(name for name, values in built_in_options("dataset").items() if "path" in values),
}
CASES = [
    (f"{group}={option}", key)
    for group in PARTS
    for option, values in built_in_options(group).items()
    for key, _ in leaves({group: values})
    if option not in NOT_WALKED and key in KEYS and key not in ELSEWHERE
]


@cache
def small_config(choice, needs):
    group, option = choice.split("=")
    fits = {task: family.tasks[task]._asdict() for task, family in FAMILY_OF.items()}
    tasks = [f"task={t}" for t, fit in fits.items() if option in fit.get(f"{group}s", ())]
    choices = [*tasks[:1], choice]
    present = dict(leaves(Composer.create().compose(choices)))
    return (*choices, *(f"{k}={v}" for k, v in SMALL.items() if k in present), *needs.split())


@cache
def outcome(overrides):
    config = Composer.create().compose([*overrides, "tracker=none"])
    trainer = build.build_trainer(config, World(torch.device("cpu")), Path())
    stepper, data, seen = trainer.stepper, trainer.task.train_data, []
    steps = (
        6
        if re.search("optimizer|amp|loss", overrides[0])
        else 0
        if "scheduler" in overrides[0]
        else 1
    )
    seen += map(trainer.plan.rate, range(6))
    with closing(trainer.loader.steps(data, 0, steps)) as loaded:
        for step, batches in enumerate(loaded):
            result = stepper.step(step, batches, trainer.plan.rate(step))
            seen.append((result.means, stepper.precision.scale))
    seen += [head.centers.sum().item() for head in stepper.heads.values()]
    return repr((len(data), seen))


@pytest.mark.parametrize(("choice", "key"), CASES)
def test_another_value_trains_otherwise(choice, key):
    needs = " ".join(extra for part, extra in NEEDS.items() if part in f"{choice} {key}")
    base = small_config(choice, needs)
    value = select(Composer.create().compose(base), key)
    if key in OTHER:
        other = OTHER[key]
    elif isinstance(value, bool):
        other = not value
    else:
        other = value // 2 + 2 if isinstance(value, int) else value / 2 if value else 0.3
    assert outcome((*base, f"{key}={other}")) != outcome(base)


def test_every_other_key_has_a_test_of_its_own():
    assert KEYS.keys() - {key for _, key in CASES} == ELSEWHERE.keys()
    sources = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert [name for name in ELSEWHERE.values() if f"def test_{name}(" not in sources] == []


@pytest.mark.parametrize("on", [False, True])
def test_the_settings_for_cuda_reach_torch(on, monkeypatch):
    calls, model, cuda = [], torch.nn.Conv2d(3, 3, 3), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *x: calls.append(x))
    monkeypatch.setattr(torch, "use_deterministic_algorithms", calls.append)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    given = [f"trainer.channels_last={on}", f"trainer.deterministic={on}"]
    settings = Composer.create().compose(given + ["trainer.memory_fraction=0.5"] * on)["trainer"]
    build._set_up_torch(settings, cuda)
    build._choose_memory_format(model, settings, cuda)
    assert (calls, torch.backends.cudnn.benchmark) == ([True, (0.5, cuda)] * on, not on)
    assert model.weight.is_contiguous(memory_format=torch.channels_last) == on


def test_the_objectives_mode_picks_the_best(launcher):
    base = ("-cd", "conf", "task=regression", "trainer.duration=3steps", "eval.every=1")
    run = launcher.train("objective.mode=max", "trainer.patience=5", base=base, SCORES="0 2 9 4")
    assert run.record["objective"] == {"name": "val/mse", "mode": "max", "value": 9}
