"""The run folder: its life cycle, its checkpoints and the versions of its files."""

from robustlr.store._digest import digest
from robustlr.store._folder import KEPT_CHECKPOINTS, MAY_CHANGE, RunFolder, decisive, write_whole
from robustlr.store._guarantee import Guarantee, Secret, plan_ledger
from robustlr.store._publish import EVALUATIONS, publish, read_evaluation
from robustlr.store._run_data import data_digest, load_data, row_digests
from robustlr.store._trained import Trained, fixed_grid, load, open_run, preprocessing_of, restore_model, save_model
from robustlr.store._upgrade import is_earlier, with_earlier_defaults
from robustlr.store._witness import witness
from robustlr.store.checkpoints import check_version, restore, save
