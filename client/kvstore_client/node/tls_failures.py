"""Says why a first call's TLS failed, and what to change. gRPC tells only in words of its own."""

import re

from kvstore_client.node.dialer import Endpoint

_CLOSED = "socket closed|reset by peer|broken pipe"


def explain(error: str, endpoint: Endpoint) -> str:
    """The error as it is, unless TLS may be its cause."""

    def says(pattern: str) -> bool:
        return bool(re.search(pattern, error, re.IGNORECASE))

    if (tls := endpoint.tls) is None:
        if says(_CLOSED):
            return "the node closed the connection; if it has TLS, set KVSTORE_CA, or tls="
    elif says("hostname verification|not in peer certificate"):
        return (
            f"the node's TLS certificate is not for the name {endpoint.node_name!r}; set "
            "KVSTORE_TLS_NAME, or Tls(name=), to one that it has, such as kvstore"
        )
    elif says("certificate has expired"):
        return "the node's TLS certificate, or its CA's, has expired; renew it, or check the clock"
    elif says("certificate is not yet valid"):
        return "the node's TLS certificate, or its CA's, is not valid yet; check the clock"
    elif says("issuer certificate|self.signed certificate|certificate signature failure"):
        trusted = f"the CA in {str(tls.ca)!r}" if tls.ca else "any of the system's CAs"
        return f"the node's TLS certificate is not from {trusted}; set KVSTORE_CA, or tls="
    elif says("wrong_version_number"):
        return "the node has no TLS; give it --tls-cert, or unset this client's TLS settings"
    elif says(f"{_CLOSED}|alert_(certificate|unknown_ca|bad_certificate)"):
        remedy = (
            f"{str(tls.cert)!r} must be from that CA, and not have expired"
            if tls.cert
            else "set KVSTORE_CLIENT_CERT and KVSTORE_CLIENT_KEY"
        )
        return f"the node closed the TLS connection; if it has --tls-client-ca, {remedy}"
    elif says("handshake|verification"):
        return f"TLS failed: {error}"
    return error
