// Loads one policy entry's packages, and unloads them.
import { mkdirSync } from 'node:fs'
import { retireAgent, startAgent } from '../agent.js'
import { RpcError } from '../channel.js'
import { watchDenials } from '../denials/watch.js'
import { FiberState, pluginContext, root, tools } from '../framework.js'
import { reasonOf } from '../mending/errors.js'
import { mendPrompts } from '../mending/prompts.js'
import { pluginOf, requiredServices } from '../mending/plugins.js'
import { mendReleases } from '../mending/releases.js'
import { mendSystemQueries } from '../mending/system.js'
import { mendRegistrations } from '../mending/tools.js'
import { fileOf, importFile, importRow, interceptImports, readPackage } from '../modules/imports.js'
import { beforeBuiltin } from '../modules/shared.js'
import { shareWithWorkers } from '../modules/workers.js'
import { messageOf, note } from '../notes.js'
import { extendPipeline } from '../requests/foreign.js'
import { anticipate, demand, provideAbsentServices, startOnDemand, whyAbsent } from '../services/demand.js'
import { anticipateSteps, measureLog } from '../turns.js'
import { evaluateDynamic } from './dynamic.js'
import { effectLabels, fibers, missingServices, observe, quiet, registeredAnything } from './observe.js'
import { planRows, pluginRows, presetRows } from './rows.js'
import { loadSkillFiles } from './skill-files.js'
import { entryOf, given, interpolate } from './values.js'

/** @typedef {import('./rows.js').Row} Row */
/** @typedef {{row: Row, fiber: import('@deepseek-ai/cordis').Fiber, bare: boolean}} Started */

const NOT_A_PLUGIN = -32001

/** @type {import('../modules/imports.js').Package[]} */
export const pinnedPackages = []
/** @type {Started[]} */
const started = []

/**
 * @param {Row} row
 * @param {string} reason
 */
const notAPlugin = (row, reason) => new RpcError(NOT_A_PLUGIN, `${row.name} is not a dsh plugin: ${reason}`)

/**
 * @param {Row} row
 * @param {any} error
 */
function failure(row, error) {
  if (error instanceof RpcError) return error
  if (row.code !== undefined) return new Error(String(error?.stack ?? error))
  console.error(error)
  return new Error(`row "${row.id}": ${reasonOf(error)}`)
}

/**
 * @param {Row} row
 * @returns {Promise<any>} undefined for a package that has no entry point
 */
async function exportsOf(row) {
  if (row.code !== undefined) return evaluateDynamic(row.code)
  if (!row.entry || !row.bundle) return importRow(row.name, row.bundle)
  const { manifest } = row.bundle
  let file
  try {
    file = fileOf(row.bundle, '.')
  } catch {
    const stated = manifest.main || manifest.exports?.['.']
    if (!stated) return undefined
    throw new Error(`its entry point ${JSON.stringify(stated)} is missing; was the package built?`)
  }
  return importFile(file)
}

/** @param {Row} row */
async function start(row) {
  const exports = await exportsOf(row)
  const plugin = pluginOf(exports)
  if (!plugin) {
    const reason = exports
      ? `it exports no \`apply\` function and no default plugin (only: ${Object.keys(exports).slice(0, 8).join(', ') || 'nothing'})`
      : 'it has no entry point'
    if (!row.entry || !row.bundle) throw new Error(`${row.name} cannot be loaded: ${reason}`)
    if (!(await loadSkillFiles(row.bundle))) throw notAPlugin(row, reason)
    return
  }
  Object.assign(plugin.inject, requiredServices(row.inject))
  for (const name of [...Object.keys(plugin.inject), ...plugin.optional]) demand(name)
  await quiet(other => !fibers.has(other)) // so that `ctx.get` finds the slow services, and rows start in order
  const fiber = pluginContext.plugin(plugin, interpolate(row.config) ?? {}).ctx.fiber
  Object.assign(fiber, { entry: entryOf(row) })
  started.push({ row, fiber, bare: plugin.bare && Boolean(row.entry) && !row.bundle?.manifest.dsh })
}

/** @param {Started} plugin */
async function confirmActive({ row, fiber, bare }) {
  // A library whose export is a function looks like a plugin until it has been run.
  const library = bare && !registeredAnything(fiber)
  await fiber.await().catch(error => {
    throw library ? notAPlugin(row, `its default export throws "${messageOf(error)}"`) : failure(row, error)
  })
  if (library) throw notAPlugin(row, 'its default export is a function that registers nothing')
}

/** A row that waits is left out, as long as another one runs: it is usually the half for dsh's web page. */
function confirmSomethingRuns() {
  const waiting = started.filter(({ fiber }) => fiber.state === FiberState.pending)
  const sourceRows = started.filter(({ row }) => row.bundle === started[0].row.bundle)
  if (!waiting.length || !sourceRows.every(plugin => waiting.includes(plugin))) return
  const reasons = waiting.map(
    ({ row, fiber }) => `row "${row.id}" needs ${missingServices(fiber).map(whyAbsent).join(' and ')}`,
  )
  throw new Error(reasons.join('; '))
}

/**
 * @param {Row[]} rows
 * @param {(row: Row, error: unknown) => void} onFailure
 */
async function startRows(rows, onFailure) {
  for (const row of rows) {
    try {
      row.disabled = [...(row.gates ?? []), row.disabled].some(gate => interpolate(gate))
      if (!row.disabled) await start(row)
    } catch (error) {
      onFailure(row, error)
    }
  }
  await quiet()
  provideAbsentServices(fibers)
  await quiet()
}

const offersToolsOrHooks = () =>
  [...effectLabels()].some(label => /^(tools\.(register|guard)\(|ctx\.on\("tools\/(?!change))/.test(label))

async function startPreset() {
  const rows = presetRows()
  if (!rows.length) return
  note(`Its own rows in the agent preset ${rows[0].preset} are loaded, since it has no tool without them.`)
  pluginRows.push(...rows)
  await startRows(rows, (row, error) => note(`A part of it failed to start: ${failure(row, error).message}`))
}

/** In dsh the folder is always there, so plugins write into it without making it. */
function makeDshHome() {
  try {
    if (process.env.DSH_HOME) mkdirSync(process.env.DSH_HOME, { recursive: true })
  } catch {
    // A full home should not stop a plugin that never uses it.
  }
}

/** @param {any} request */
export async function load({ packages, config, rows, settings, workspace, secrets, settleMs }) {
  Object.assign(given, {
    workspace,
    settleMs: settleMs ?? 0,
    secrets: secrets ?? {},
    settings: settings ?? {},
  })
  Object.assign(process.env, secrets)
  makeDshHome()
  root.baseUrl = `file://${process.env.DSH_HOME ?? ''}/` // what plugins resolve their neighbours from
  const sources = packages.map((/** @type {any} */ source) =>
    source.root ? readPackage(source.name, source.root) : source,
  )
  pinnedPackages.push(...sources.filter((/** @type {any} */ source) => source.root))
  planRows(sources, config, rows ?? {})

  mendRegistrations(tools)
  mendPrompts()
  mendReleases()
  measureLog()
  beforeBuiltin(['os'], mendSystemQueries)
  beforeBuiltin(['worker_threads'], shareWithWorkers)
  extendPipeline()
  observe()
  startOnDemand()
  interceptImports(pinnedPackages, source => {
    anticipate(source)
    anticipateSteps(source)
  })
  watchDenials()

  await startRows(pluginRows, (row, error) => {
    throw failure(row, error)
  })
  for (const plugin of started) await confirmActive(plugin)
  confirmSomethingRuns()
  if (!offersToolsOrHooks()) await startPreset()
  await startAgent(workspace)
}

/** Plugins first, newest first, while the services that their disposers use are still there. */
export async function stop() {
  await retireAgent()
  const plugins = [...fibers].filter(fiber => fiber.parent === pluginContext)
  await Promise.all(plugins.toReversed().map(fiber => fiber.dispose()))
  await root.fiber.dispose()
}
