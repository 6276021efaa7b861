# The public names. Type checkers read this file, and so does the lazy loader in __init__.py.
from . import behaviors as behaviors, plot as plot
from .behaviors.behavior import Behavior as Behavior, Margin as Margin
from .behaviors.behavior_files import read_behavior as read_behavior
from .behaviors.functions import BatchDetector as BatchDetector, GroupDetector as GroupDetector, Versioned as Versioned
from .behaviors.prompt_files import read_prompts as read_prompts
from .core import stats as stats
from .core.criteria import Criteria as Criteria
from .core.directions import Direction as Direction
from .core.doses import Dose as Dose, Pin as Pin
from .core.geometry import (
    dose_at as dose_at,
    drive as drive,
    ladder as ladder,
    participation_ratio as participation_ratio,
)
from .core.targets import Neuron as Neuron
from .engine import load as load
from .jobs.confirmation import confirm as confirm
from .jobs.descriptions import describe as describe
from .jobs.discovery import discover as discover
from .jobs.exports import export as export
from .jobs.reading import read as read
from .jobs.scans import scan as scan
from .measure.ladders import sweep as sweep
from .measure.requests import generate as generate
from .measure.search import find_windows as find_windows
from .measure.sweeps import Sweep as Sweep
from .measure.verdicts import Verdict as Verdict
from .measure.window_tables import Windows as Windows, windows as windows
from .model.calibration import calibrate as calibrate
from .model.hooks import cosine as cosine, inject as inject, pin as pin
from .model.saes import Features as Features
from .model.subject import Subject as Subject
from .ranking import rankers as rankers
from .ranking.attribution import Attribution as Attribution, attribute as attribute
from .ranking.comparison import Comparison as Comparison, compare as compare
from .ranking.scores import Scores as Scores
from .ranking.screens import screen as screen
from .scoring.gates import coherent as coherent
from .scoring.judges import JudgeRefused as JudgeRefused, endpoint_judge as endpoint_judge, local_judge as local_judge
from .storage.result import Result as Result
from .storage.vector_files import read_direction as read_direction
from .studies.ablations import ablate as ablate
from .studies.audits import Audit as Audit, audit as audit
from .studies.capabilities import capability as capability
from .studies.ceilings import find_ceilings as find_ceilings
from .studies.combinations import search_pair as search_pair, stack as stack
from .studies.controls import (
    affordance as affordance,
    positive_control as positive_control,
    random_controls as random_controls,
)
from .studies.curves import MarginCurves as MarginCurves, margin_curves as margin_curves
from .studies.drives import drive_curve as drive_curve, locate_pin as locate_pin
from .studies.forecasts import Forecast as Forecast, fit_ceiling as fit_ceiling, paper_m_star as paper_m_star
from .studies.offaxis import WriteGeometry as WriteGeometry, write_geometry as write_geometry
from .studies.onset import Surface as Surface, surface as surface
from .studies.predictions import Predictions as Predictions
from .studies.schedules import durations as durations, release as release
from .studies.steering import baselines as baselines, mean_difference as mean_difference
from .studies.super_weights import super_weight as super_weight
from .studies.tuning import base_vs_instruct as base_vs_instruct
