"""The sample archive, taken apart and put together again with changes."""

import io
import json
import zipfile
from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.pt2")
PROGRAM = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"


def members():
    """Each file of the sample, with JSON parsed."""
    with zipfile.ZipFile(SAMPLE) as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in files.items()}


def zipped(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(f"sample/{name}", data if isinstance(data, bytes) else json.dumps(data))
    return buffer.getvalue()
