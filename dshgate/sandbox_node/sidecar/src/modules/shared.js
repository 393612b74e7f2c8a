// The one copy of dsh's packages that the sidecar and every plugin in this sandbox use.
import * as cordis from '@deepseek-ai/cordis'
import * as cosmokit from '@deepseek-ai/cosmokit'
import * as agent from '@deepseek-ai/dsh-agent'
import * as llm from '@deepseek-ai/dsh-llm'
import * as scope from '@deepseek-ai/dsh-scope'
import * as session from '@deepseek-ai/dsh-session'
import * as systemPrompt from '@deepseek-ai/dsh-system-prompt'
import * as timeout from '@deepseek-ai/dsh-timeout'
import * as tools from '@deepseek-ai/dsh-tools'
import * as schemastery from '@deepseek-ai/schemastery'
import { runChunk, setRequire } from 'dshgate:boot'
import { defineTool } from '../mending/tools.js'
import { chunkName } from './chunk-name.js'

export const SCOPE = '@deepseek-ai/'

// The added names are later releases'.
const core = {
  cordis,
  cosmokit,
  schemastery,
  'dsh-agent': agent,
  'dsh-llm': { ...llm, ToolCallId: llm.CallId },
  'dsh-scope': scope,
  'dsh-session': { ...session, SessionSeq: Number, SessionLogOffset: Number },
  'dsh-system-prompt': systemPrompt,
  'dsh-timeout': timeout,
  'dsh-tools': { ...tools, defineTool },
}
/** @type {Map<string, any>} */
const loaded = new Map(
  Object.entries(core).map(([name, exports]) => [SCOPE + name, { __esModule: true, ...exports }]),
)
const available = new Set(SHARED_MODULES)

/** @param {string} specifier */
export const isShared = specifier => available.has(specifier)

/** @type {Map<string, () => void>} */
const preparations = new Map()

/**
 * Puts off work on some of Node's own modules until one of them is asked for.
 * @param {string[]} names
 * @param {() => void} prepare
 */
export function beforeBuiltin(names, prepare) {
  const once = () => {
    for (const name of names) preparations.delete(name)
    prepare()
  }
  for (const name of names) preparations.set(name, once)
}

/** @param {string} specifier */
export const prepareBuiltin = specifier => preparations.get(specifier.replace('node:', ''))?.()

// The one way to Node's modules that no import hook sees, and a dynamic plugin's only way.
const { getBuiltinModule } = process
process.getBuiltinModule = (/** @type {string} */ specifier) => {
  prepareBuiltin(specifier)
  return /** @type {any} */ (getBuiltinModule(specifier))
}

/**
 * A shared module's exports, loaded at first use; or one of Node's own modules.
 * @param {string} specifier
 * @returns {any}
 */
export function shared(specifier) {
  if (!isShared(specifier)) return process.getBuiltinModule(specifier)
  if (!loaded.has(specifier)) loaded.set(specifier, runChunk(chunkName(specifier), shared))
  return loaded.get(specifier)
}

setRequire(shared)
