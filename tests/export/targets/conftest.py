import pytest

from export import export as export_function


@pytest.fixture
def convert(tmp_path):
    """Exports a model by way of its folder, and returns the report."""

    def run(model, name, **options):
        model.save_pretrained(tmp_path / f"source of {name}")
        return export_function(tmp_path / f"source of {name}", tmp_path / name, **options)

    return run
