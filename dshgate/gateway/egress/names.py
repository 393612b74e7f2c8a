"""A sandbox's DNS. Every answer is made here, and no query is ever passed on."""

from collections.abc import Callable

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdatatype
import dns.rrset

from dshgate.policy.hosts import parse_host

TTL = 30  # seconds; short, since a new egress process learns a wildcard's names from their queries
MAX_QUERY = 12 + 255 + 4  # bytes that are read: the header, the longest name, its type and class


def answer(packet: bytes, address_of: Callable[[str], str]) -> bytes | None:
    """Each well-formed name has one IPv4 address and nothing else. None for what is not a query."""
    if int.from_bytes(packet[4:6]) != 1:  # before parsing, since each question may cost a whole name
        return None
    try:
        query = dns.message.from_wire(packet[:MAX_QUERY], question_only=True)
        reply = dns.message.make_response(query, recursion_available=True)
    except dns.exception.DNSException:
        return None
    if query.opcode() != dns.opcode.QUERY:
        return None
    question = query.question[0]
    try:
        name = parse_host(question.name.to_text())
    except ValueError:
        name = None
    if isinstance(name, str) and not name.endswith((".in-addr.arpa", ".ip6.arpa")):
        address = address_of(name)
        if question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, TTL, "IN", "A", address))
    else:
        reply.set_rcode(dns.rcode.NXDOMAIN)
    return reply.to_wire()
