"""The run folder: its life cycle, its checkpoints and the versions of its files."""

from robustlr.store._digest import digest
from robustlr.store._folder import KEPT_CHECKPOINTS, RunFolder, write_whole
from robustlr.store._guarantee import Guarantee, Secret, plan_ledger
from robustlr.store._identity import decisive, has_stored_defaults
from robustlr.store._life_cycle import OpenRun, RunPlan, purpose_key, run_to_end
from robustlr.store._publish import EVALUATIONS, publish, read_evaluation
from robustlr.store._text_files import read_text_files, save_text_files
from robustlr.store._upgrade import upgraded
from robustlr.store.checkpoints import check_version, restore, restore_model, save, save_model
