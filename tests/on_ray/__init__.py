"""Tests that share one real Ray of several nodes."""
