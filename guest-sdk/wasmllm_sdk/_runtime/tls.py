"""Stands in for `ssl`, which WebAssembly's Python lacks and HTTP clients import.

The host makes every TLS connection and always verifies it, so a context's settings change nothing.
"""

from enum import IntEnum
from typing import NoReturn

# urllib3 refuses to load beside any other library.
OPENSSL_VERSION = "OpenSSL (none in a guest: the host makes its TLS connections)"
OPENSSL_VERSION_INFO = (3, 0, 0, 0, 0)
OPENSSL_VERSION_NUMBER = 0x30000000
HAS_SNI = HAS_NEVER_CHECK_COMMON_NAME = True
CERT_NONE, CERT_OPTIONAL, CERT_REQUIRED = range(3)
PROTOCOL_TLS, PROTOCOL_TLS_CLIENT = 2, 16
OP_NO_COMPRESSION = OP_NO_TICKET = OP_NO_SSLv2 = OP_NO_SSLv3 = 0
VERIFY_X509_PARTIAL_CHAIN = VERIFY_X509_STRICT = 0

Purpose = IntEnum("Purpose", ["SERVER_AUTH", "CLIENT_AUTH"])
TLSVersion = IntEnum("TLSVersion", ["MINIMUM_SUPPORTED", "TLSv1_2", "TLSv1_3", "MAXIMUM_SUPPORTED"])


class SSLError(OSError): ...


class SSLCertVerificationError(SSLError, ValueError): ...


class SSLEOFError(SSLError): ...


class SSLSyscallError(SSLError): ...


class SSLWantReadError(SSLError): ...


class SSLWantWriteError(SSLError): ...


class SSLObject: ...


class SSLSocket: ...


class MemoryBIO: ...


CertificateError = SSLCertVerificationError


class SSLContext:
    check_hostname = True
    verify_mode = CERT_REQUIRED
    options = verify_flags = 0
    post_handshake_auth = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Takes any settings."""

    load_default_certs = load_verify_locations = set_alpn_protocols = set_ciphers = __init__

    def wrap_socket(self, *args: object, **kwargs: object) -> NoReturn:
        raise SSLError("only the host makes TLS connections, and it sends no client certificate")

    wrap_bio = load_cert_chain = wrap_socket


create_default_context = _create_default_https_context = _create_unverified_context = SSLContext
