"""Carries requests to replicas, and resumes them elsewhere when one is lost."""
