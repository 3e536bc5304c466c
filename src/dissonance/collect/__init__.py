"""Collect responses from people: tasks, enrolment, quotas, recruiters, payments, and the server."""
