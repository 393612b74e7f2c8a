// Credentials: the policy's secrets and `env`, then whatever the plugin itself has stored in its home.
import Credentials from '@deepseek-ai/dsh-credentials'
import { explain } from '../denials/explain.js'
import { readDocument, storeInDocument } from './home-document.js'

/** @typedef {import('@deepseek-ai/dsh-credentials').CredentialRef} Name */

const FILE = '.credentials.yaml'

/** @param {Name} name */
function find(name) {
  const fromPolicy = process.env[name]
  if (fromPolicy) return { value: fromPolicy, source: 'env' }
  const stored = readDocument(FILE)[name]
  return typeof stored === 'string' && stored ? { value: stored, source: 'file' } : undefined
}

export default class PolicyCredentials extends Credentials {
  /**
   * @override
   * @param {Name} name
   */
  async resolve(name) {
    const found = find(name)
    if (!found) explain('env', name)
    return found
  }

  /**
   * @override
   * @param {Name} name
   */
  async describe(name) {
    const found = find(name)
    return found
      ? { configured: true, source: found.source, writable: found.source !== 'env' }
      : { configured: false, writable: true }
  }

  /**
   * @override
   * @param {Name} name
   * @param {string | undefined} value
   */
  async set(name, value) {
    if (process.env[name])
      throw new Error(`the credential ${name} comes from the policy, so a plugin cannot change it`)
    storeInDocument(FILE, name, value)
    this.notifyUpdated(name)
  }

  /**
   * @override
   * @param {Name} name
   */
  unset(name) {
    return this.set(name, undefined)
  }
}
