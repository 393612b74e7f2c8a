// What a plugin gets for a service that has no meaning here, so that the rest of it can run.
import { pluginRows } from '../loading/rows.js'
import { unsupported } from '../notes.js'

/** Offering something harms nobody when nobody comes for it; asking for something cannot be answered. */
const OFFER = /^(handle|intercept|on|register.*)$/

/** The parts that do have a true answer here. */
const ANSWERS = new Map(
  Object.entries({
    'loader.entries': () =>
      pluginRows
        .map(({ id, name, config, disabled }) => ({ id, disabled, options: { id, name, config, disabled } }))
        .values(),
    'loader.await': async () => {},
    'webRuntime.trustedHosts': [],
    'webRuntime.lanAddresses': [],
  }),
)

/**
 * @param {string} path
 * @param {string} reason
 * @returns {any}
 */
export const absentService = (path, reason) =>
  new Proxy(() => {}, {
    get: (_, key) =>
      typeof key === 'symbol' || key === 'then'
        ? undefined
        : (ANSWERS.get(`${path}.${key}`) ?? absentService(`${path}.${key}`, reason)),
    apply() {
      if (OFFER.test(path.slice(path.lastIndexOf('.') + 1))) return () => {}
      throw unsupported(path, reason)
    },
  })
