"""The drift alarm. The `callback` module imports transformers, so it is not imported here."""

from silent_exit.alarm.drift import Drift
from silent_exit.alarm.online import Alarm
from silent_exit.alarm.run_alarm import RunAlarm, find_pressure_steps, replay_alarm

__all__ = ["Alarm", "Drift", "RunAlarm", "find_pressure_steps", "replay_alarm"]
