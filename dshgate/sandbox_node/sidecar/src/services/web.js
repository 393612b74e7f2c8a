// dsh's web service, with a fetch provider. The sandbox's network grants bind it as they bind any `fetch`.
import Web, { WebError } from '@deepseek-ai/dsh-web'
import { isPlugins } from '../framework.js'
import { messageOf } from '../notes.js'

const LARGEST_BODY = 5 * 1024 * 1024
const TEXTUAL = /^$|^text\/|json|xml|javascript|yaml/

/** @param {Response} response */
async function readBody(response) {
  const chunks = []
  let size = 0
  for await (const chunk of response.body ?? []) {
    chunks.push(chunk)
    if ((size += chunk.length) > LARGEST_BODY) break
  }
  return { bytes: Buffer.concat(chunks, Math.min(size, LARGEST_BODY)), truncated: size > LARGEST_BODY }
}

/** @type {import('@deepseek-ai/dsh-web').WebFetchProvider} */
const httpProvider = {
  id: 'http',
  available: () => true,
  async fetch({ url }, signal) {
    const response = await fetch(url, { signal }).catch(error => {
      throw new WebError(`cannot fetch ${url}: ${messageOf(error.cause ?? error)}`, 'WEB_PROVIDER_ERROR')
    })
    const type = response.headers.get('content-type')?.toLowerCase() ?? ''
    if (!TEXTUAL.test(type)) {
      await response.body?.cancel()
      throw new WebError(`${url} is ${type}, not text`, 'WEB_UNSUPPORTED_CONTENT_TYPE')
    }
    const { bytes, truncated } = await readBody(response)
    const content = new TextDecoder(type.match(/charset="?([\w-]+)/)?.[1]).decode(bytes)
    return {
      url: response.url,
      statusCode: response.status,
      body: { kind: type.includes('html') ? 'html' : 'text', content },
      truncated,
    }
  },
}

export default class SandboxWeb extends Web {
  /** @type {Set<'search' | 'fetch'>} */
  providedByPlugins = new Set()

  /** @param {ConstructorParameters<typeof Web>} args */
  constructor(...args) {
    super(...args)
    /** @type {Partial<Record<'search' | 'fetch', () => void>>} */
    this.withdrawDefault = {}
    this.registerFetchProvider(httpProvider)
  }

  /**
   * dsh refuses to choose between two providers, so a plugin's takes the place of the default.
   * @param {'search' | 'fetch'} kind
   * @param {() => () => void} register
   */
  admit(kind, register) {
    if (!isPlugins(this.ctx)) return (this.withdrawDefault[kind] = register())
    this.providedByPlugins.add(kind)
    this.withdrawDefault[kind]?.()
    return register()
  }

  /**
   * @override
   * @param {import('@deepseek-ai/dsh-web').WebSearchProvider} provider
   */
  registerSearchProvider(provider) {
    return this.admit('search', () => super.registerSearchProvider(provider))
  }

  /**
   * @override
   * @param {import('@deepseek-ai/dsh-web').WebFetchProvider} provider
   */
  registerFetchProvider(provider) {
    return this.admit('fetch', () => super.registerFetchProvider(provider))
  }
}
