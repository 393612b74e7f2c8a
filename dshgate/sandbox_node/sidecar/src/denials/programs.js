// Notices programs that could not be started, by the plugin or by a shell that it started.
import { existsSync } from 'node:fs'
import path from 'node:path'
import { explain } from './explain.js'
import { intercept, isRefusal } from './files.js'

/** What dash, bash and env say. */
const COMPLAINT =
  /^(?:\S*sh|\S*env|\S+\.sh): (?:line )?(?:\d+: )?['‘]?([^\s:'’]+)['’]?: (?:command not found|not found|Permission denied|No such file or directory)$/gm
const CANNOT_EXECUTE = new Set([126, 127])
const WATCHED_BYTES = 16384

/**
 * @param {unknown} program
 * @param {unknown} [cwd]
 */
function explainStart(program, cwd) {
  // A missing working directory fails the start in the same way, and existsSync explains that itself.
  if (typeof cwd === 'string' && cwd) existsSync(cwd)
  explain('exec', path.basename(String(program)))
}

/**
 * @param {unknown} stderr
 * @param {number | null} status
 */
function explainComplaints(stderr, status) {
  // "Permission denied" is also said of a redirection, but then the status is another.
  for (const [line, program] of String(stderr ?? '')
    .slice(-WATCHED_BYTES)
    .matchAll(COMPLAINT)) {
    if (line.endsWith('not found') || CANNOT_EXECUTE.has(status ?? 0)) explainStart(program)
  }
}

/** @param {import('node:child_process').ChildProcess} child */
function watchErrorOutput(child) {
  const { stderr } = child
  if (!stderr) return
  let tail = ''
  // Not a listener, which would start the stream flowing before the plugin reads it.
  intercept(stderr, 'push', (target, self, args) => {
    if (args[0]) tail = (tail + args[0].slice(-WATCHED_BYTES)).slice(-WATCHED_BYTES)
    return Reflect.apply(target, self, args)
  })
  child.prependOnceListener('close', status => explainComplaints(tail, status))
}

/** @param {any} outcome what a synchronous start returned or threw */
function explainOutcome(outcome) {
  const error = outcome?.error ?? outcome
  if (isRefusal(error)) explainStart(error.path)
  else explainComplaints(outcome?.stderr, outcome?.status)
}

export function watchPrograms() {
  const childProcess = process.getBuiltinModule('node:child_process')
  intercept(childProcess.ChildProcess.prototype, 'spawn', (target, /** @type {any} */ child, args) => {
    try {
      return Reflect.apply(target, child, args)
    } finally {
      if (child.pid === undefined) {
        explainStart(args[0]?.file, args[0]?.cwd)
        // A helper that always starts in dsh may have no listener, and its refusal would end the plugin.
        child.once('error', (/** @type {Error} */ error) => {
          if (!child.listenerCount('error')) console.error(error.message)
        })
      } else watchErrorOutput(child)
    }
  })
  for (const name of ['spawnSync', 'execSync', 'execFileSync']) {
    intercept(childProcess, name, (target, self, args) => {
      let outcome
      try {
        return (outcome = Reflect.apply(target, self, args))
      } catch (error) {
        throw (outcome = error)
      } finally {
        explainOutcome(outcome)
      }
    })
  }
}
