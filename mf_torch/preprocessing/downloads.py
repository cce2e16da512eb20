"""Named datasets, downloaded once into the user's cache directory."""

import sys
from pathlib import Path

from mf_torch.errors import UserError
from mf_torch.option_formatting import format_setting


def fetch(name: str, url: str, checksum: str) -> Path:
    """Return the path of the dataset's zip file, downloading it unless `checksum` is cached.

    pooch downloads to a temporary path, so an interrupted download leaves no partial file.
    """
    import pooch
    from requests import HTTPError, RequestException

    cache_directory = pooch.os_cache("mf-torch")
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), timeout=30, chunk_size=1 << 16
    )
    try:
        return Path(
            pooch.retrieve(url, checksum, f"{name}.zip", cache_directory, downloader=downloader)
        )
    except HTTPError as error:
        cause = f"the server returned an error ({error})"
    except RequestException:
        cause = "there is no connection to the server, or it broke off"
    except OSError as error:
        cause = f"{cache_directory} cannot be written ({error.strerror})"
    except ValueError:
        cause = f"the downloaded file does not match the published checksum, {checksum}"
    raise UserError(
        f"Cannot download {name}: {cause}. Try again, or fetch {url} yourself and pass it as "
        f"{format_setting('data.path', name + '.zip')}."
    )
