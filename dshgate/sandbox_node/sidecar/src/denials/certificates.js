// Notices servers whose authority is not trusted. Seen at the socket, since most plugins catch the error
// and pass on no more than "fetch failed".
import { currentRequest } from '../channel.js'

const UNKNOWN_AUTHORITY = new Set([
  'CERT_UNTRUSTED',
  'DEPTH_ZERO_SELF_SIGNED_CERT',
  'SELF_SIGNED_CERT_IN_CHAIN',
  'UNABLE_TO_GET_ISSUER_CERT',
  'UNABLE_TO_GET_ISSUER_CERT_LOCALLY',
  'UNABLE_TO_VERIFY_LEAF_SIGNATURE',
])

/**
 * @param {string | undefined} host
 * @param {any} error
 */
export function noticeCertificate(host, error) {
  if (!UNKNOWN_AUTHORITY.has(error?.code)) return
  const advice =
    `dshgate: the certificate of ${host ?? 'a server'} is not trusted (${error.code}). ` +
    "The deployer can add its authority with the policy's `egress.ca_file`."
  console.error(advice)
  const request = currentRequest()
  if (request) request.advice ??= advice
}
