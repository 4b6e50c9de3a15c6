"""Encryption of database columns, with one data key per upload, job or webhook.

Column names, categories, options and error messages are patient data, and a database retains deleted rows in
free pages, write-ahead logs and replicas. The data key is a file in the store; deleting it makes those copies
undecryptable.
"""

import base64
import json
import os
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from shapward_jobs.runtime.cache import LruCache
from shapward_jobs.storage.base import Store

_MAX_CACHED_KEYS = 4096
_NONCE_BYTES = 12


def get_data_key_path(resource_id: str) -> str:
    """Return the store path of the data key of `resource_id`."""
    return f"seals/{resource_id}"


class RecordCipher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ciphers: LruCache[str, AESGCM] = LruCache(_MAX_CACHED_KEYS)

    def is_key_cached(self, resource_id: str) -> bool:
        """Return whether the data key of `resource_id` is cached, so that decryption needs no store read."""
        return resource_id in self._ciphers

    def create_key_and_encrypt(self, resource_id: str, value: Any) -> str:
        """Generate and store a data key for `resource_id`, and return `value` encrypted with it."""
        self._store.write_bytes(get_data_key_path(resource_id), AESGCM.generate_key(256))
        return self.encrypt_value(resource_id, value)

    def encrypt_value(self, resource_id: str, value: Any) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        ciphertext = self._get_cipher(resource_id).encrypt(
            nonce, json.dumps(value).encode(), resource_id.encode()
        )
        return base64.b64encode(nonce + ciphertext).decode()

    def decrypt_value(self, resource_id: str, encoded_ciphertext: str) -> Any:
        """Decrypt `encoded_ciphertext`. Raise FileNotFoundError if the key of `resource_id` was deleted."""
        payload = base64.b64decode(encoded_ciphertext)
        return json.loads(
            self._get_cipher(resource_id).decrypt(
                payload[:_NONCE_BYTES], payload[_NONCE_BYTES:], resource_id.encode()
            )
        )

    def _get_cipher(self, resource_id: str) -> AESGCM:
        return self._ciphers.get_or_load(
            resource_id, lambda: AESGCM(self._store.read_bytes(get_data_key_path(resource_id)))
        )
