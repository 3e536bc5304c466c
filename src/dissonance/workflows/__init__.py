"""The commands that join a study to the lenses: init, import, explain, judgments, report and demo."""
